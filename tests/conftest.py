"""The fixtures that all tests share, and the order in which test files run."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Without cached bytecode, each of the hundred processes that tests start compiles the libraries.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import asyncio
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from inference.backend.gateway import Backend
from networking.discovery.interfaces import loopback_name
from node.base.process import allow_open_files
from scripts.dev.checkpoints import write_tokenizer, write_weights
from tests.support.models import LLAMA
from tests.support.nodes import Nodes

# A shell's background job ignores SIGINT, and so would the nodes that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
allow_open_files(4096)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")

# Slow files, by NAME in test_NAME.py. One that began last would leave the other workers idle.
LONGEST_FIRST = (
    "tensor",
    "failover",
    "real_model",
    "viewer_activity",
    "viewer",
    "operations",
    "membership",
    "doctor",
    "memory_pool",
    "spec_decode",
    "store",
    "flagships",
    "vision",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    text = "list the skipped tests in this file, so that `pytest @FILE` runs them"
    parser.addoption("--skipped-to", type=Path, metavar="FILE", help=text)
    parser.addoption("--webkit", action="store_true", help="run the viewer's tests in WebKitGTK")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("skipped_to"):
        skipped = terminalreporter.stats.get("skipped", ())
        path.write_text("".join(f"{report.nodeid}\n" for report in skipped))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("it runs with --slow")


def pytest_collection_modifyitems(items):
    order = {f"test_{name}": index for index, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


@pytest.fixture(scope="session")
def backend():
    return Backend()


@pytest.fixture(scope="session")
def on_mlx(backend):
    """Call a function on the MLX thread."""
    return lambda job, *args, **kwargs: asyncio.run(backend.executor.run(job, *args, **kwargs))


@pytest.fixture(scope="session")
def make_model(on_mlx):
    """A function that writes a tiny random model and its tokenizer into a folder."""

    def make(folder, config=LLAMA, **options):
        on_mlx(write_weights, folder, config, **options)
        write_tokenizer(folder, config["vocab_size"])
        return folder

    return make


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, make_model):
    """A folder of two models: `tiny`, and `long`, whose replies can run until interrupted."""
    root = tmp_path_factory.mktemp("models")
    make_model(root / "tiny")
    make_model(root / "long", LLAMA | {"max_position_embeddings": 100_000}, seed=1)
    return root


@pytest.fixture(scope="session")
def tiny(model_dir):
    """The folder of a four-layer Llama with random weights."""
    return model_dir / "tiny"


@pytest.fixture
def nodes(tmp_path):
    """Starts nodes for one test, and stops them after it."""
    with Nodes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def pair(tmp_path_factory, model_dir):
    """Two nodes that split every model. Shared between tests: do not stop them."""
    with Nodes(tmp_path_factory.mktemp("pair")) as started:
        yield started.cluster(2, "--model-dir", model_dir, "--min-nodes", 2)


@pytest.fixture(scope="session")
def loopback():
    """The name of this machine's loopback interface."""
    return loopback_name()
