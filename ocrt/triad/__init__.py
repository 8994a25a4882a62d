"""The object-concept-relation triad, as modules over any ViT's tokens."""

from ocrt.triad.concepts import Concepts, ConceptSelection
from ocrt.triad.model import Triad, TriadOutput
from ocrt.triad.objects import BroadcastDecoder, ObjectDiscovery, Objects, SlotAttention
from ocrt.triad.relations import RelationGraph, Relations

__all__ = [
    "BroadcastDecoder",
    "ConceptSelection",
    "Concepts",
    "ObjectDiscovery",
    "Objects",
    "RelationGraph",
    "Relations",
    "SlotAttention",
    "Triad",
    "TriadOutput",
]
