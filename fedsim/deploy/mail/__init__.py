"""Carries envelopes through the SuperLink's port by requests that are all safe to repeat.

Flower's Fleet API hands a message out once, so a cut connection loses it, and it takes nine round
trips to answer one. Here the link keeps each site's letter and reply until the coordinator has
done with them, and a node's one call brings a reply and waits for the next letter.
"""
