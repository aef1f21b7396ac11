"""Programs for many devices: meshes, shards, the exchanges between them, and MPI jobs."""
