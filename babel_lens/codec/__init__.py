"""The stored maps. Compact and paper codecs stand behind one interface, `Codec`."""
