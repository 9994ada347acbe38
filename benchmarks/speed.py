"""All of `models` and `operators`, beside the peers.

benchmarks/run --lavapipe speed
"""

import models
import operators

if __name__ == "__main__":
    models.main()
    print()
    operators.main()
