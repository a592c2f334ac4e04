"""Every byte that is shared or stored. A change here is a change of format."""
