"""From raw points to one immutable `PreprocessedScan`. Importing this package loads no torch."""
