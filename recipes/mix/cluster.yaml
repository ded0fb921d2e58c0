# The defaults suit one machine.
ray_address: local
