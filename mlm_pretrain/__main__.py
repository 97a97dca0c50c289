import sys

from mlm_pretrain.cli import main

sys.exit(main())
