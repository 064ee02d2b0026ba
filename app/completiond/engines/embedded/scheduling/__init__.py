"""What each step computes, and which sequences hold memory."""
