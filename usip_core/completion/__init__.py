"""PF-Net, and the completion of single shapes."""
