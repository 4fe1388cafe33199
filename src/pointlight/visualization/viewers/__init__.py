"""The browser viewer and SIBR's remote viewer protocol. Both listen on loopback only."""
