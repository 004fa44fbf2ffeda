from ..layers.recurrent import Gru, Lstm, PeepholeLstm, Rnn, TreeLstm
from ..layers.sequence import ChainedLSTM, SequenceGru, SequenceLstm, SequenceRnn
from ..training.parallel import DataParallel
