"""What the devices of the power tree draw, and how far their meters are believed."""
