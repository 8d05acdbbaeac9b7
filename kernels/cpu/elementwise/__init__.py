"""Operations that are bound by memory."""
