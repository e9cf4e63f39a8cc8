"""Ground height estimation on a grid."""
