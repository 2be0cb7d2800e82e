"""Self-signed certificates, as a user would give to --tls-cert."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from node.base.config import TlsFiles


def write_certificate(folder, name="studio.example", *, passphrase=None):
    """Write a certificate for `name` and 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    hosts = [x509.DNSName(name), x509.IPAddress(ip_address("127.0.0.1"))]
    validity = now - timedelta(1), now + timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *validity)
    certificate = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    pem, encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    if passphrase:
        encryption = serialization.BestAvailableEncryption(passphrase)
    folder.mkdir(exist_ok=True)
    files = TlsFiles(folder / "cert.pem", folder / "key.pem")
    files.certificate.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    files.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    return files
