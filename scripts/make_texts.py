"""Writes the texts of the accuracy figures in docs/performance.md, from files that come with Python and pip.

    calibration.jsonl  for snug compress: the standard library's source, and as much from installed packages' READMEs
    held-out.jsonl     for snug eval: technical prose, from the Python reference that help() shows
    held-out.txt       the same as one text, for samples that are longer than a document

The first two have different sources, so they share no document. Nothing is random. The held-out text depends only on
the release of Python, and the calibration also on the installed packages; the digests that are printed tell whether two
machines have made the same files.
"""

import argparse
import hashlib
import importlib.metadata
import json
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

# All sizes are in characters, of which a token has about four.
_FROM_EACH_SOURCE = 500_000  # One source alone has more than the 65,536 tokens that snug compress draws.
_HELD_OUT = 100_000  # snug eval and the test of recall each need over 8,192 tokens.
_SHORTEST_DOCUMENT = 1_500
_LONGEST_DOCUMENT = 8_000  # Longer ones are cut, so that the text comes from many documents.

_OWN_PACKAGE = "vllm-snug"  # Its README would change the calibration from one commit to the next.
_MARKUP_LINE = re.compile(r"\s*(<|\[?!\[|\.\. |:\w+:|\[[^\]]*\]: )")  # HTML, badges, directives and links' targets.


class Document(NamedTuple):
    source: str
    text: str


def standard_library() -> Iterator[Document]:
    """The public modules that are one file each. Private ones include files that describe this machine."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if path.stem in sys.stdlib_module_names:
            yield Document(f"stdlib/{path.name}", path.read_text("utf-8"))


def readmes() -> Iterator[Document]:
    """A package's metadata holds its README, as the description."""
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata.json
        name = re.sub(r"[-_.]+", "-", str(metadata.get("name"))).lower()
        if name != _OWN_PACKAGE:
            lines = str(metadata.get("description", "")).splitlines()
            yield Document(f"readme/{name}", "\n".join(line for line in lines if not _MARKUP_LINE.match(line)))


def language_reference() -> Iterator[Document]:
    for name, text in topics.items():
        yield Document(f"reference/{name}", text)


def _shuffled(documents: Iterable[Document]) -> list[Document]:
    """The order comes from a hash of the names, so one more package does not move all the others."""
    return sorted(documents, key=lambda document: hashlib.sha256(document.source.encode()).digest())


def _new_paragraphs(text: str, seen: set[str]) -> list[str]:
    """The text's first paragraphs that no earlier document had, up to the length of the longest document."""
    paragraphs = []
    length = 0
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        if paragraph in seen:
            continue
        length += len(paragraph)
        if length > _LONGEST_DOCUMENT:
            break
        paragraphs.append(paragraph)
    return paragraphs


def select(documents: Iterable[Document], total_length: int, seen: set[str]) -> list[Document]:
    """Takes documents until they have the total length, or there are no more.

    No paragraph in `seen` is taken, and those that are taken are added to it. Some topics of the reference contain
    others whole, and the packages of one project often share a README.
    """
    selected = []
    length = 0
    for document in _shuffled(documents):
        paragraphs = _new_paragraphs(document.text, seen)
        text = "\n\n".join(paragraphs)
        if len(text) < _SHORTEST_DOCUMENT:
            continue
        seen.update(paragraphs)
        selected.append(Document(document.source, text))
        length += len(text)
        if length >= total_length:
            break
    return selected


def write(path: Path, documents: list[Document]) -> None:
    content = "".join(json.dumps(document._asdict()) + "\n" for document in documents).encode()
    path.write_bytes(content)
    length = sum(len(document.text) for document in documents)
    digest = hashlib.sha256(content).hexdigest()[:12]
    print(f"{path}: {len(documents)} documents, {length:,} characters, SHA-256 {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/texts"), help="(default: build/texts)")
    args = parser.parse_args()

    seen: set[str] = set()
    held_out = select(language_reference(), _HELD_OUT, seen)  # It comes first, so that no package can change it.
    code = select(standard_library(), _FROM_EACH_SOURCE, seen)
    prose = select(readmes(), _FROM_EACH_SOURCE, seen)
    if not code:
        sys.exit("This Python has no source files for its standard library; use one that has.")

    print(f"From Python {platform.python_version()}: {len(code)} modules and {len(prose)} READMEs")
    args.folder.mkdir(parents=True, exist_ok=True)
    write(args.folder / "calibration.jsonl", code + prose)
    write(args.folder / "held-out.jsonl", held_out)
    (args.folder / "held-out.txt").write_text("\n\n".join(document.text for document in held_out) + "\n", "utf-8")


if __name__ == "__main__":
    main()
