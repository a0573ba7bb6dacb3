"""Reading what users write in TOML: files, their tables, and the kinds of value in them."""
