"""Each setting, its default and its help, declared once. Flags and TOML keys follow from them."""
