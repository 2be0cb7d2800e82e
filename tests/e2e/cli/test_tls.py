"""HTTPS with a user's certificate, and how commands verify a node by the cluster key."""

import socket
import ssl
import threading
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import pytest

from node.base.config import TlsFiles, UsageError
from node.base.home import cluster_key, running_nodes
from node.base.tls import ServerTls, load_certificate
from node.cli.channels import allowed_security
from node.cli.client import Client
from tests.support.certificates import write_certificate
from tests.support.commands import command, home_of, report


@pytest.mark.parametrize(
    ("url", "with_key", "without_key"),
    [
        ("http://127.0.0.1:1", "clear cluster public", "clear public"),
        ("http://localhost:1", "clear cluster public", "clear public"),
        ("http://[::1]:1", "clear cluster public", "clear public"),
        ("http://192.0.2.1:1", "cluster public", "clear public"),
        ("http://localhost.example:1", "cluster public", "clear public"),
        ("https://127.0.0.1:1", "cluster public", "public"),
    ],
)
def test_a_holder_of_the_key_is_never_in_clear_beyond_loopback(url, with_key, without_key):
    assert allowed_security(url, has_cluster_key=True) == with_key.split()
    assert allowed_security(url, has_cluster_key=False) == without_key.split()


def test_a_default_node_proves_the_cluster_key(pair, tmp_path):
    url = pair[0].url.replace("http", "https")
    assert len(report("status", "--url", url, home=home_of(pair[0]))["nodes"]) == 2
    cluster_key(tmp_path)
    refused = command("status", "--url", url, "--api-key", "k", home=tmp_path)
    assert refused.exit_code == 1 and "does not have the cluster key" in refused.stderr
    assert "Traceback" not in pair[0].log


def test_what_does_not_speak_tls_is_sent_no_key(tmp_path, monkeypatch):
    monkeypatch.setattr("node.cli.channels._is_loopback", lambda host: False)
    received = []

    def answer_in_clear():
        for _ in range(2):
            with server.accept()[0] as connection:
                received.append(connection.recv(2**16))
                connection.sendall(b"HTTP/1.1 401 Unauthorized\r\n\r\n")

    cluster_key(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer_in_clear, daemon=True).start()
        client = Client(f"http://127.0.0.1:{server.getsockname()[1]}", "s3cret", tmp_path)
        with pytest.raises(UsageError, match="does not speak TLS"):
            client.request_json("/v1/cluster")
    assert [first[:1] for first in received] == [b"\x16", b"\x16"]


def test_a_node_with_a_certificate(nodes, tmp_path):
    files = write_certificate(tmp_path / "tls")
    node = nodes.start("--no-mdns", "--tls-cert", files.certificate, "--tls-key", files.key)
    address = node.url.removeprefix("https://")

    def status(connection, host="localhost"):
        with closing(connection):
            connection.request("GET", "/v1/cluster", headers={"Host": host})
            return connection.getresponse().status

    def trusting(certificate):
        return HTTPSConnection(address, context=ssl.create_default_context(cadata=certificate))

    first = files.certificate.read_text()
    assert status(trusting(first), "studio.example") == 200
    assert status(HTTPConnection(address)) == 400
    assert "SSL_CERT_FILE" in command("status", "--url", address, home=tmp_path).stderr
    assert report("status", "--url", address, home=tmp_path, SSL_CERT_FILE=str(files.certificate))

    client, old_key = Client(f"http://{address}", home=nodes.home), cluster_key(nodes.home)
    assert client.request_json("/v1/cluster")
    assert command("key", "--rotate", home=nodes.home).stdout.strip() not in ("", old_key)
    assert client.request_json("/v1/cluster")

    files.key.write_text("half a renewal")
    assert status(trusting(first)) == 200 and "Keeping the certificate" in node.log
    renewed = write_certificate(tmp_path / "tls", "new.example").certificate.read_text()
    assert status(trusting(renewed), "new.example") == 200
    assert "Traceback" not in node.log

    assert command("stop", home=nodes.home).stdout == "n1 has stopped.\n"
    assert not running_nodes(nodes.home) and node.process.wait(30) == 0
    logged = command("logs", home=nodes.home).stdout
    assert "n1 is serving at https://" in logged and " n1 INFO Stopping." in logged


def test_a_users_certificate_is_served_on_a_full_disk(tmp_path, monkeypatch, caplog):
    tls = ServerTls(lambda: "key", write_certificate(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "unwritable"))
    assert tls.context() is tls.context() is tls.user_certificate.context
    assert caplog.text.count("cannot verify this node") == 1
    (tmp_path / "unwritable").mkdir()
    tls.context()
    assert tls._key == "key"


def test_bad_certificate_files_are_named(tmp_path):
    good, other = write_certificate(tmp_path / "a"), write_certificate(tmp_path / "b")
    locked = write_certificate(tmp_path / "c", passphrase=b"p")
    for files, cause in [
        ((tmp_path / "none", good.key), "--tls-cert .* cannot be read: No such file"),
        ((good.certificate, tmp_path), "--tls-key .* cannot be read: Is a directory"),
        ((good.key, good.certificate), "--tls-cert .* is not a certificate"),
        ((good.certificate, good.certificate), "--tls-key .* is not a private key"),
        ((good.certificate, other.key), "is not the key of the first certificate"),
        (locked, "has a passphrase"),
    ]:
        with pytest.raises(UsageError, match=cause):
            load_certificate(TlsFiles(*files))
    (both := tmp_path / "both").write_text(good.key.read_text() + good.certificate.read_text())
    assert load_certificate(TlsFiles(both, both)).names == ("studio.example", "127.0.0.1")
