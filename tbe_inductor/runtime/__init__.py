"""The host's side: eager launches, and the state that outlives a call."""
