from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.serving.peers.session import actions

app = FastAPI()


class Act(BaseModel):
    observation: list[float]


class Action(BaseModel):
    action: list[float]


class Items(BaseModel):
    observation: list[list[float]]


class Choice(BaseModel):
    action: int


@app.post("/choose")
async def choose(request: Items) -> Choice:
    return Choice(action=int(actions(request.observation).argmax()))


@app.post("/act")
async def act(request: Act) -> Action:
    return Action(action=actions([request.observation])[0].tolist())
