"""A process that steps some environments. It is started as a module, so the user's script is never imported again."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from acktr.envs.backends.serial import SerialEnvs
from acktr.errors import EnvError, InputError


def serve(connection: Connection) -> None:
    """Answer each request with (result, None) or (None, error), until the parent closes the connection."""
    envs = None
    try:
        while True:
            command, arguments = connection.recv()
            try:
                if envs is None:
                    sys.path[:], finders, make, options = arguments
                    sys.meta_path += finders
                    envs = SerialEnvs(pickle.loads(make), **options)
                    connection.send(((envs.observation_space, envs.action_space, envs.facts), None))
                else:
                    connection.send((getattr(envs, command)(*arguments), None))
            except (EnvError, InputError) as error:
                connection.send((None, error))
            except Exception as error:
                connection.send((None, EnvError(f"it raised {error!r}.\n{traceback.format_exc().rstrip()}")))
    except (EOFError, OSError):
        if envs is not None:
            envs.close()


def _exit_with_parent(parent: int) -> None:
    """A hung environment never looks at the connection again, so this is what ends it if the parent is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    channel, stack_file, parent_id = map(int, sys.argv[1:])
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
    serve(Connection(channel))
