"""What may arrive in a payload: pydantic schemas, limits and the tensor codec."""
