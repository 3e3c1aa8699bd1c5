from zerostream.frontends.cli import main

raise SystemExit(main())
