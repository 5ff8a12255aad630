import sys

from spark_agent.guard.main import main

if __name__ == "__main__":
    main(sys.argv[1:])
