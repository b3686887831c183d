"""The running product, used as its users do."""
