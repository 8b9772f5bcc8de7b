"""YAML as hb_mapper reads it, spelled so that every reader agrees and a change touches one place only.

hb_mapper reads YAML 1.1: `off` and `no` are false, `<<` merges, and the last of two equal keys wins. An alias shares
its value with the anchor, so raising one node of `node_info` would raise the others too.
"""

import copy
import io
import itertools
import re

from ruamel.yaml import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from qbisect.job.yaml_files import round_trip

MERGE, BOOLEAN = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:bool"
OLD_TRUTH = re.compile(r"(?P<true>yes|Yes|YES|on|On|ON)|no|No|NO|off|Off|OFF")
MOST_VALUES = 200_000  # aliases of aliases can spell out to billions


def spelled_out(text: str) -> str:
    """The same settings and comments, with no alias, merge key or repeated key. Plain text stays as it is."""
    root, speller, stream = round_trip().compose(text), _Speller(), io.StringIO()
    plain = speller.spell(root) if root else None
    if not speller.changed:
        return text
    round_trip().serialize(plain, stream)
    return stream.getvalue()


class _Speller:
    def __init__(self) -> None:
        self.changed = False
        self._seen: set[int] = set()
        self._count = itertools.count()

    def spell(self, node: Node, is_key: bool = False) -> Node:
        if next(self._count) > MOST_VALUES:
            raise YAMLError(f"its aliases spell out to over {MOST_VALUES:,} values")
        plain = copy.copy(node)
        self.changed |= node.anchor is not None
        plain.anchor, plain.comment = None, None if id(node) in self._seen else node.comment
        self._seen.add(id(node))
        if isinstance(node, MappingNode):
            plain.value = [(self.spell(key, is_key=True), self.spell(value)) for key, value in self._entries(node)]
        elif isinstance(node, SequenceNode):
            plain.value = [self.spell(item) for item in node.value]
        elif isinstance(node, ScalarNode) and not (is_key or node.style) and (truth := OLD_TRUTH.fullmatch(node.value)):
            self.changed = True
            return ScalarNode(BOOLEAN, str(bool(truth["true"])), comment=plain.comment)
        return plain

    def _entries(self, mapping: MappingNode) -> list[tuple[Node, Node]]:
        """Its own keys win over merged ones, and an earlier merged mapping over a later one."""
        merged, own = [], []
        for key, value in mapping.value:
            if key.tag != MERGE:
                own.append((key, value))
                continue
            for source in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise YAMLError("<< takes only mappings")
                merged += self._entries(source)
        entries = {key.value if isinstance(key, ScalarNode) else key: (key, value) for key, value in merged + own}
        self.changed |= len(own) != len(mapping.value) or len(entries) != len(own)
        return list(entries.values())
