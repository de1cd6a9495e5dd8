"""What any TensorFlow program here needs: compiled calls, variables, replicas, saved state, threads and cores."""
