"""Send a file of unusual requests to a running node, check each status, and print each answer.

    python -m scripts.check.requests cases.json http://localhost:5280 CHAT_MODEL EMBEDDING_MODEL

A case has `id`, `path`, `body` or `raw`, `expect_status` and `expect`, and may have `method`,
`headers` and `check`. In its body, "MODEL" and "EMBED" stand for the two models. `check` is a
Python expression over the parsed answer `r` and its `text`, so read a file before you run it.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

from node.base.process import DIRECT_OPENER


def send(case: dict[str, Any], url: str, model: str, embed: str) -> tuple[int, str]:
    """The status and body of the answer to one case."""
    body = case.get("raw") or json.dumps(case["body"])
    body = body.replace('"MODEL"', json.dumps(model)).replace('"EMBED"', json.dumps(embed))
    headers = {"Content-Type": "application/json"} | case.get("headers", {})
    request = Request(url + case["path"], body.encode(), headers, method=case.get("method", "POST"))
    try:
        response = DIRECT_OPENER.open(request, timeout=300)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def main(cases: str, url: str, model: str, embed: str) -> int:
    """Returns the number of cases that failed."""
    failed = 0
    for case in json.loads(Path(cases).read_bytes()):
        status, answer = send(case, url, model, embed)
        passed = status in case["expect_status"]
        if passed and "check" in case:
            passed = bool(eval(case["check"], {"r": json.loads(answer), "text": answer}))
        failed += not passed
        print(f"{'ok' if passed else 'FAILED'} {status} {case['id']}: {case['expect']}")
        print(f"    {answer[-300:]!r}")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", help="a JSON file with a list of cases")
    parser.add_argument("url", help="the node's address")
    parser.add_argument("model", help="a chat model")
    parser.add_argument("embed", help="an embedding model")
    args = parser.parse_args()
    sys.exit(main(args.cases, args.url, args.model, args.embed))
