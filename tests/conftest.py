import jax

# For pmap and shard_map. It has to be set before JAX starts.
jax.config.update("jax_num_cpu_devices", 4)
