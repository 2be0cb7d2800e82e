"""The program: wires inference and networking together."""
