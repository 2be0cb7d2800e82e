"""A home that an earlier ringlet wrote opens whole. The fixture's README says what is in it."""

import fcntl
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from inference.backend.kv_cache.block_pool import BlockKV
from inference.prefix_cache.disk import DiskCache, salt_of
from inference.prefix_cache.index import BlockHasher, key_of
from inference.scheduler.scheduler import SchedulerConfig
from node.base.config import Config
from node.base.home import RunningNode, running_nodes
from node.base.named_keys import hash_of, read_records
from node.cluster.keys import Keyring
from node.models.storage.store import WeightStore
from node.settings.ledger import DELETED, settings_of
from node.settings.store import SettingsStore

FIXTURE = Path(__file__).parents[2] / "fixtures/home_v1/home"
REVISION = "hub-10aed96e0c7d372b0686c045eb4205cbeb30cacd"
RETIRED_KEY = "a6010a0bdd66d0c0abb1809e7044a303f2089acd8b8a6fa1"


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "home")


@pytest.mark.parametrize("given", [None, RETIRED_KEY], ids=["no --key", "a retired --key"])
def test_the_key_gives_the_same_cluster_and_api_key(home, given):
    keyring = Keyring(Config("n", home, key=given))
    assert keyring.key == "5a33e83044da0e1e250b50b436d45248998509a390a314a8"
    assert keyring.identity.fingerprint == "d72c74f82f7f30dc"
    assert keyring.api_key == "rl-0779309f02f0691b7091a57c5693a930c64c9814"


def test_named_keys_keep_their_hashes_rights_and_revocations():
    keys = read_records(FIXTURE.parents[1] / "api_keys_v1")
    assert [(key.name, key.id, key.admin, key.revoked) for key in keys] == [
        ("gone", "32e17b0ecc7c8846", False, True),
        ("agent", "a14232463caa71f3", False, False),
        ("laptop", "c4dea7c76809ca97", True, False),
    ]
    agent = "ringlet-933bdb4bb7e03638308ecd62863c8447aa24fdcbd440d534133749a2449b44bc"
    assert keys[1].sha256 == hash_of(agent)


def test_the_settings_keep_their_values_times_and_deletions(home):
    store = SettingsStore(home)
    ledger = store.sync((), {})
    found, model = settings_of(ledger), settings_of(ledger).models["example/tiny"]
    assert store.problem is None and found.aliases == {"small": "example/tiny"}
    assert (model.ttl, model.profiles["exact"].sampling) == (1800, {"temperature": 0})
    deletions = [(entry.key, entry.changed_at) for entry in ledger if entry.value == DELETED]
    assert deletions == [(("aliases", "gone"), 1798602386881770776)]
    assert store.path.read_text() == (FIXTURE / "settings.toml").read_text()


def test_the_store_keeps_each_piece_that_was_fetched(home):
    store = WeightStore(home)
    store.remove_leftovers()
    (listed,) = store.entries()
    entry = store.find(listed.revision)
    assert (entry.model, entry.fingerprint, entry.copy.share) == ("example/tiny", REVISION, "part")
    tensors = {name: pieces for (_, name), pieces in entry.tensors().items()}
    intact = {name for name, pieces in tensors.items() if len(entry.read(pieces)) == len(pieces)}
    assert intact == {name for name in tensors if name.startswith("model.layers.1.")}
    assert len(intact) == 9


def test_the_prefix_blocks_are_found_by_their_tokens_and_load(home, on_mlx):
    def shapes(layer_block):
        (fields,) = BlockKV.from_host(layer_block).part_fields()
        return {name: array.shape for name, array in fields.items()}

    disk = DiskCache(home / "prefixes", 2**20)
    spec = SimpleNamespace(fingerprint=REVISION, dtype="float32", kv_bits=None, group=None)
    hasher = BlockHasher(salt_of(spec), SchedulerConfig().block)
    key = key_of([index % 256 for index in range(300)] + [43] * 4)
    blocks = next(hasher.prefixes_among(key, disk.names(), is_trimmable=True))
    assert [(block.start, block.stop) for block in blocks] == [(0, 256), (256, 303)]
    for block in blocks:
        shape = (1, 1, block.stop - block.start, 4)
        assert on_mlx(shapes, disk.load(block.id, [1])[1]) == {"keys": shape, "values": shape}


def test_the_running_record_is_read_while_locked_and_removed_after(home):
    (path,) = (home / "running").iterdir()
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert running_nodes(home) == [RunningNode("26da90fc", "a", None, "lo", 43755, False)]
    assert running_nodes(home) == [] and not path.exists()
