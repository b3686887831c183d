"""Provides typed clients for the admin API: one that blocks, and one for asyncio."""

from tidegate.client.clients import AsyncClient, Client
from tidegate.replies import ApiError

__all__ = ["ApiError", "AsyncClient", "Client"]
