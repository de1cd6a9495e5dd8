"""One vector-environment interface over Gymnasium, ALE, EnvPool and old Gym. Nothing here imports TensorFlow."""
