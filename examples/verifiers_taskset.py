"""A small taskset of `verifiers` with a tool, for examples/verifiers_task.py. It knows nothing of cleanrft."""

import verifiers.v1 as vf

__all__ = ["GlossaryTaskset"]
GLOSSARY = {f"word{n}": f"meaning{n * 37 % 101}" for n in range(100)}


class GlossaryToolset(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "glossary"

    @vf.tool
    def look_up(self, word: str) -> str:
        """Find a word in the glossary."""
        return GLOSSARY[word]


class GlossaryData(vf.TaskData):
    meaning: str


class GlossaryTask(vf.Task[GlossaryData]):
    @classmethod
    def toolsets(cls, config: vf.TaskConfig) -> list[vf.Toolset]:
        return [GlossaryToolset(vf.ToolsetConfig())]

    @vf.reward(weight=1.0)
    async def meaning(self, trace: vf.Trace) -> float:
        return float(self.data.meaning in trace.last_reply.replace(".", " ").split())


class GlossaryTaskset(vf.Taskset[GlossaryTask, vf.TasksetConfig]):
    def load(self) -> list[GlossaryTask]:
        question = "What does {} mean? Look it up, and reply with the meaning."
        rows = [GlossaryData(prompt=question.format(word), meaning=meaning) for word, meaning in GLOSSARY.items()]
        return [GlossaryTask(row, self.config.task) for row in rows]


if __name__ == "__main__":  # verifiers starts the tool's server so
    GlossaryToolset.run()
