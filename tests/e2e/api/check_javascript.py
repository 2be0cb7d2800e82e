"""The JavaScript SDKs and Vercel's AI SDK each talk to a split model, whose replies are scripted.

    uv run python -m tests.e2e.api.check_javascript [FOLDER]

This installs the latest release of each package with npm, unless FOLDER has them in its
node_modules. Node.js 22 or later comes from PATH. The checks are in check_javascript.mjs.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.nodes import Nodes
from tests.support.scripted_pair import start_scripted_pair

PACKAGES = ["openai", "@anthropic-ai/sdk", "ollama", "ai", "zod"]
PACKAGES += [f"@ai-sdk/{name}" for name in ("openai", "openai-compatible", "anthropic")]
# In this Python's folder, `node` is ringlet and not Node.js.
SEARCH_PATH = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
ENVIRONMENT = os.environ | {"PATH": os.pathsep.join(SEARCH_PATH)}


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch)) as nodes:
        folder = Path(arguments[0] if arguments else scratch).resolve()
        if not (folder / "node_modules").exists():
            latest = [f"{name}@latest" for name in PACKAGES]
            install = ["npm", "install", "--prefix", folder, "--ignore-scripts", *latest]
            subprocess.run(install, env=ENVIRONMENT, check=True)
        for name in PACKAGES:
            manifest = folder / "node_modules" / name / "package.json"
            print(name, json.loads(manifest.read_text())["version"], flush=True)
        ingress, other = start_scripted_pair(nodes)
        nodes.callback(other.process.send_signal, signal.SIGCONT)  # The script pauses this node.
        # Node.js looks for packages beside the script.
        script = shutil.copy(Path(__file__).with_suffix(".mjs"), folder)
        command = ["node", script, ingress.url, str(other.process.pid)]
        return subprocess.run(command, env=ENVIRONMENT, timeout=240).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
