import sys

from softmax_xent._self_check import main

sys.exit(main())
