"""The peers that flatshard is measured beside."""
