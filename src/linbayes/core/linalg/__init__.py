"""Arrays, triangular factors and doubled precision."""
