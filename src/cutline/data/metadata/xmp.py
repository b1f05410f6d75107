"""Parsing the descriptive properties of an XMP packet, and adding a description to one."""

import contextlib
from typing import NoReturn
from xml.dom import minidom
from xml.etree import ElementTree
from xml.parsers.expat import ExpatError

from cutline.data.names import hash_caption
from cutline.data.writers import replace_control_characters

MAX_PACKET_BYTES = 20_000_000

GENERATED_HASH = "generated_hash"
"""The field that holds the `hash_caption` of a description that Cutline wrote."""

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_DC = "http://purl.org/dc/elements/1.1/"
_PHOTOSHOP = "http://ns.adobe.com/photoshop/1.0/"
_CUTLINE = "urn:cutline:xmp:1.0/"
_PROPERTIES = {
    f"{{{_DC}}}description": "description",
    f"{{{_DC}}}title": "title",
    f"{{{_DC}}}subject": "keywords",
    f"{{{_DC}}}creator": "creator",
    f"{{{_PHOTOSHOP}}}Headline": "headline",
    "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}PersonInImage": "people",
    "{http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/}Location": "location",
    f"{{{_PHOTOSHOP}}}City": "city",
    f"{{{_PHOTOSHOP}}}State": "state",
    f"{{{_PHOTOSHOP}}}Country": "country",
    f"{{{_CUTLINE}}}GeneratedDescriptionHash": GENERATED_HASH,
}
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_EMPTY_PACKET = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF}"/></x:xmpmeta>'
_DESCRIPTION_TEMPLATE = f"""\
<rdf:Description xmlns:rdf="{_RDF}" xmlns:dc="{_DC}" xmlns:cutline="{_CUTLINE}">
 <dc:description><rdf:Alt><rdf:li xml:lang="x-default"/></rdf:Alt></dc:description>
</rdf:Description>"""


class _TreeBuilder(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> NoReturn:
        """XMP has no document type, and one could declare entities that expand without limit."""
        raise ValueError("it has a DOCTYPE declaration")


def parse_xmp(packet: bytes) -> dict[str, str]:
    """Return the fields that have a value. Raises ValueError if `packet` is not XMP."""
    fields: dict[str, str] = {}
    for description in _parse_rdf(packet).iterfind(f"{{{_RDF}}}Description"):
        values = description.attrib | {child.tag: _read_value(child) for child in description}
        fields |= {
            name: value
            for tag, name in _PROPERTIES.items()
            if (value := values.get(tag, "").strip())
        }
    return fields


def create_sidecar(description: str, embedded_packet: bytes | None) -> bytes:
    """Return the image's own packet with `description` added.

    Photo software reads a sidecar in place of the embedded packet, so one that held only the
    description would hide the image's keywords and rating.
    """
    description = replace_control_characters(description)
    if embedded_packet:
        with contextlib.suppress(ValueError, ExpatError, RecursionError):
            _parse_rdf(embedded_packet)
            return _add_description(_strip_padding(embedded_packet), description)
    return _add_description(_EMPTY_PACKET.encode(), description)


def _strip_padding(packet: bytes) -> bytes:
    is_utf16 = b"\0" in packet[:4]
    return packet if is_utf16 else packet.strip(b"\0 \t\r\n")


def _parse_rdf(packet: bytes) -> ElementTree.Element:
    if len(packet) > MAX_PACKET_BYTES:
        raise ValueError(f"it has over {MAX_PACKET_BYTES:,} bytes, the limit")
    parser = ElementTree.XMLParser(target=_TreeBuilder())
    try:
        root = ElementTree.fromstring(_strip_padding(packet), parser)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(str(error)) from None
    if (rdf := next(root.iter(f"{{{_RDF}}}RDF"), None)) is None:
        raise ValueError("it has no rdf:RDF element")
    return rdf


def _read_value(element: ElementTree.Element) -> str:
    """Return a text, the default language of a set of translations, or a list joined by '; '."""
    items = [item for item in element.iterfind(f"*/{{{_RDF}}}li") if (item.text or "").strip()]
    if element.find(f"{{{_RDF}}}Alt") is not None:
        items = sorted(items, key=lambda item: item.get(_LANGUAGE) != "x-default")[:1]
    return "; ".join((item.text or "").strip() for item in items) or element.text or ""


def _add_description(packet: bytes, description: str) -> bytes:
    """Unlike ElementTree, minidom keeps the namespace prefixes, by which some programs read XMP."""
    document = minidom.parseString(packet)
    rdf, about = document.getElementsByTagNameNS(_RDF, "RDF")[0], ""
    for resource in rdf.getElementsByTagNameNS(_RDF, "Description"):
        if resource.parentNode is not rdf:
            continue
        about = about or resource.getAttributeNS(_RDF, "about")
        for namespace, name in ((_DC, "description"), (_CUTLINE, "GeneratedDescriptionHash")):
            if resource.hasAttributeNS(namespace, name):
                resource.removeAttributeNS(namespace, name)
            for element in resource.getElementsByTagNameNS(namespace, name):
                if element.parentNode is resource:  # it is empty, or a camera's default
                    resource.removeChild(element)
    added = minidom.parseString(_DESCRIPTION_TEMPLATE).getElementsByTagName("rdf:Description")[0]
    added.setAttribute("rdf:about", about)
    added.setAttribute("cutline:GeneratedDescriptionHash", hash_caption(description))
    added.getElementsByTagName("rdf:li")[0].appendChild(document.createTextNode(description))
    rdf.appendChild(document.importNode(added, True))
    header = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    root = document.documentElement or rdf
    return f'{header}\n{root.toxml()}\n<?xpacket end="w"?>\n'.encode()
