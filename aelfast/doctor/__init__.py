"""What `aelfast doctor` finds out: the parts of this install, and whether each op is right on them."""
