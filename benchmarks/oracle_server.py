"""`lpp serve`, told the true length for each prompt, as a bound for `learning.py`.

python benchmarks/oracle_server.py LENGTHS.json [the options of lpp serve]
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from lpp.cli import main
from lpp.scheduling import Forecast
from lpp.serving.call import Call
from lpp.serving.lengths import Lengths

KNOWN = json.loads(Path(sys.argv[1]).read_text())


class Told(Lengths):
    async def forecast(self, call: Call, queued: bool = True) -> Forecast:
        return Forecast.exact(KNOWN[call.chat[-1]["content"]])


with patch("lpp.commands.serve.LearnedLengths", Told):
    sys.exit(main(["serve", *sys.argv[2:]]))
