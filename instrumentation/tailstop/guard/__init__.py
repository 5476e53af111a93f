"""What every call passes through: admit, send, settle. Start with `model_call.py`."""
