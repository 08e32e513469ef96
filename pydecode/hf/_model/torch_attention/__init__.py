"""Attention for packed tokens in torch, for any device.

A GPU's step is paced by its launches. So a call of the model is planned once on the host, the plan
goes to the device in one copy, and each layer of a decoding step makes one call of attention.
"""
