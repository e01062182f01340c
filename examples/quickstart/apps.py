"""An ordinary Flower app, protected by changing one line: flwr run examples/quickstart"""

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from learning import accuracy, network, partition, train

from fedsieve.server import Sieved

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    strategy = Sieved(FedAvg(min_available_nodes=4), max_faulty=1)  # it was only the FedAvg
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(network().state_dict()),
        train_config=ConfigRecord({"lr": 0.1}),
        num_rounds=context.run_config["rounds"],
    )


def model_and_data(message, context):
    model, node = network(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, partition(node["partition-id"], node["num-partitions"])


@client.train()
def fit(message, context):
    model, data = model_and_data(message, context)
    loss = train(model, data, message.content["config"]["lr"])
    if context.node_config.get("hostile"):  # set it at one node, to see the protection at work
        for weights in model.parameters():
            weights.data *= -5
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    model, data = model_and_data(message, context)
    metrics = MetricRecord({"accuracy": accuracy(model, data), "num-examples": len(data)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
