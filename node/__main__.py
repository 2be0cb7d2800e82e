from node.launcher import ringlet

ringlet()
