"""What crosses a bulk connection: plain TCP that carries one stream's rows beside its gRPC call.

`Bulk` in `actfeed.proto` describes the exchange.
"""

import struct

GREETING_BYTES = TICKET_BYTES = 16
ADMITTED = b"\1"
MOST_CONNECTIONS = 8
STRIPE = struct.Struct("<4Q")
"""Comes before each stripe: its parcel's number and size, and where it starts and stops in that."""
