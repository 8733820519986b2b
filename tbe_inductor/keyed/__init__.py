"""Tables keyed by raw ids: their index, the op that maps ids to rows ahead of a lookup, and their state dict."""
