"""Settings, worker processes and wiring: the only package that connects the other layers."""
