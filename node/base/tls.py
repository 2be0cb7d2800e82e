"""TLS for the HTTP API: by the cluster key for our own commands, and by --tls-cert for others.

A command asks for the server name HTTP_TLS_NAME, and so gets the cluster's certificate.
"""

import logging
import ssl
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from networking.security.identity import HTTP_TLS_NAME, TLS_NAME, Identity
from node.base.config import TlsFiles, UsageError

log = logging.getLogger(__name__)


def cluster_client_context(identity: Identity) -> ssl.SSLContext:
    """A context that trusts only the holders of the cluster key. Ask it for HTTP_TLS_NAME."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=identity.http_credentials().authority.decode())
    return context


def _cluster_server_context(cluster_key: str) -> ssl.SSLContext:
    credentials = Identity(cluster_key).http_credentials()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:  # Mode 0600. The ssl module loads only from files.
        file.write(credentials.certificate + credentials.private_key)
        file.flush()
        context.load_cert_chain(file.name)
    return context


@dataclass(frozen=True)
class UserCertificate:
    """What --tls-cert and --tls-key hold."""

    context: ssl.SSLContext
    names: tuple[str, ...]  # The host names and addresses that it is for, in lower case.


def load_certificate(files: TlsFiles) -> UserCertificate:
    """Load a certificate and its key, or raise a UsageError that names the file at fault."""
    cert, key = f"--tls-cert {str(files.certificate)!r}", f"--tls-key {str(files.key)!r}"
    try:
        leaf = x509.load_pem_x509_certificates(_read(files.certificate, cert))[0]
    except ValueError as error:
        message = f"{cert} is not a certificate in PEM, which has a line BEGIN CERTIFICATE."
        raise UsageError(message) from error
    try:
        private_key = load_pem_private_key(_read(files.key, key), password=None)
    except TypeError as error:
        message = f"{key} has a passphrase. Remove it: openssl pkey -in OLD -out NEW"
        raise UsageError(message) from error
    except (ValueError, UnsupportedAlgorithm) as error:
        message = f"{key} is not a private key in PEM, which has a line BEGIN PRIVATE KEY."
        raise UsageError(message) from error
    if private_key.public_key() != leaf.public_key():
        raise UsageError(f"{key} is not the key of the first certificate in {cert}.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(files.certificate, files.key, password="")
    except OSError as error:  # Such as a key that is too short.
        raise UsageError(f"OpenSSL refuses {cert}: {error}") from error
    if (expiry := leaf.not_valid_after_utc) < datetime.now(UTC):
        log.warning("%s expired on %s, so clients will refuse it.", cert, expiry.date())
    return UserCertificate(context, _names_in(leaf))


def _read(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{what} cannot be read: {error.strerror}.") from error


def _names_in(certificate: x509.Certificate) -> tuple[str, ...]:
    with suppress(x509.ExtensionNotFound):
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        hosts = (name for name in names if isinstance(name, x509.DNSName | x509.IPAddress))
        return tuple(str(host.value).lower() for host in hosts)
    return ()


class ServerTls:
    """A node's certificates for HTTP. They follow the cluster key, and renewals of --tls-cert."""

    def __init__(self, cluster_key: Callable[[], str], files: TlsFiles | None) -> None:
        self._cluster_key, self._files = cluster_key, files
        self._lock = threading.Lock()
        self._files_version = self._version_of_files()
        self.user_certificate = load_certificate(files) if files else None
        # Both are set by the first TLS connection, so that a node starts on a full disk too.
        self._key: str | None = None  # Empty while its certificate cannot be loaded.
        self._cluster_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    @property
    def names(self) -> tuple[str, ...]:
        """The host names and addresses that --tls-cert is for."""
        return self.user_certificate.names if self.user_certificate else ()

    def context(self) -> ssl.SSLContext:
        """The context for a new connection. This blocks on the disk."""
        with self._lock:
            if (key := self._cluster_key()) != self._key:
                self._take_key(key)
            if self._files and (version := self._version_of_files()) != self._files_version:
                self._files_version = version
                try:
                    self.user_certificate = load_certificate(self._files)
                except UsageError as error:  # A renewal may have replaced only one file so far.
                    log.warning("Keeping the certificate in use: %s", error)
            user = self.user_certificate
            context = user.context if user else self._cluster_context
            context.sni_callback = self._choose_certificate
            return context

    def _take_key(self, key: str) -> None:
        try:
            self._cluster_context, self._key = _cluster_server_context(key), key
        except OSError as error:  # Clients of --tls-cert are still served.
            if self._key != "":
                log.warning("Commands cannot verify this node without a temporary file: %s", error)
            self._cluster_context, self._key = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ""

    def _choose_certificate(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object
    ) -> int | None:
        if name == TLS_NAME:  # A peer at the wrong port, which a certificate would mislead.
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        if name == HTTP_TLS_NAME:
            connection.context = self._cluster_context
        return None

    def _version_of_files(self) -> object:
        with suppress(OSError):
            stats = [path.stat() for path in self._files or ()]
            return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        return None
