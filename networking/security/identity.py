"""What is derived from the cluster key: TLS certificates, a fingerprint and an API key."""

import hashlib
import hmac
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

OPEN_KEY = "open"  # The public cluster key of --open, which then needs no code path of its own.
# The name in every node's certificate: addresses change, and the signature proves membership.
TLS_NAME = "ringlet"
HTTP_TLS_NAME = "ringlet-http"
_AUTHORITY_NAME = "ringlet cluster"


def is_guessable(cluster_key: str) -> bool:
    """Whether a person may have made up this key, so that its public fingerprint gives it away.

    The strength of a phrase cannot be measured, so only 128 bits or more in hexadecimal pass, and
    not if they mostly repeat or count.
    """
    if not re.fullmatch(r"[0-9a-fA-F]{32,}", cluster_key):
        return True
    steps = [(int(after, 16) - int(before, 16)) % 16 for before, after in pairwise(cluster_key)]
    runs = [tuple(steps[start : start + 4]) for start in range(len(steps) - 3)]
    return len(set(runs)) < 0.75 * len(runs)


@dataclass(frozen=True)
class Credentials:
    """One node's TLS material, in PEM. `authority` is the cluster's CA certificate."""

    authority: bytes
    certificate: bytes
    private_key: bytes


class Identity:
    """The values that every holder of one cluster key derives alike.

    `fingerprint` is public and tells clusters apart in announcements. `api_key` is secret and is
    the default bearer token of the HTTP API.
    """

    def __init__(self, cluster_key: str) -> None:
        # Slow on purpose: the fingerprint is public, and a home may hold a guessable key.
        self._secret = hashlib.scrypt(cluster_key.encode(), salt=b"ringlet 1", n=2**14, r=8, p=1)
        self.fingerprint = self._derive("fingerprint")[:8].hex()
        self.api_key = "rl-" + self._derive("api key")[:20].hex()

    def credentials(self) -> Credentials:
        """A fresh key and certificate, signed by the CA that is derived from the cluster key."""
        return self._issue("authority", TLS_NAME)

    def http_credentials(self) -> Credentials:
        """The same for the HTTP API. They have a CA of their own, so they admit no peer."""
        return self._issue("http authority", HTTP_TLS_NAME)

    def _issue(self, purpose: str, name: str) -> Credentials:
        # A 248-bit number is always below the curve's order, so it is a valid private key.
        scalar = int.from_bytes(self._derive(purpose)[:31]) + 1
        authority = ec.derive_private_key(scalar, ec.SECP256R1())
        own = ec.generate_private_key(ec.SECP256R1())
        return Credentials(
            _sign_certificate(
                _AUTHORITY_NAME, authority, authority, x509.BasicConstraints(True, 0)
            ),
            _sign_certificate(
                name, own, authority, x509.SubjectAlternativeName([x509.DNSName(name)])
            ),
            own.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            ),
        )

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")


def _sign_certificate(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    authority: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={_AUTHORITY_NAME}"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Always valid, so that a wrong clock keeps no node out.
        .not_valid_before(datetime(1970, 1, 2))
        .not_valid_after(datetime(9999, 12, 31))
        .add_extension(extension, critical=True)
        .sign(authority, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
