"""A tracked recording as label files, as a bag, or for the Rerun viewer."""
