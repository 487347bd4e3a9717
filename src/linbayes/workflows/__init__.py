"""A workflow fits a specification many times: to validate it, or to compare it with others."""
