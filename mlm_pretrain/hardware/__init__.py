"""Choosing the device and the precision; drivers, builds of torch, and memory."""
